"""Other tools' job files."""
