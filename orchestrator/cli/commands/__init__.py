"""One file of commands for each subject. They import their views when they run, to keep start-up short."""
