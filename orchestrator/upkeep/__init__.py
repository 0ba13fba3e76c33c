"""Looking after accounts and state: setup, doctor, leaked machines and recovery."""
