"""From a job file to a run that is checked, priced, bundled and stored. Commands and workflows both call it."""
