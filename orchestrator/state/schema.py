"""The database's tables. A change needs a higher version, and a step in migrations.py."""

VERSION = 3

# Charges, shortfalls, measurements and costs repeat what the runs hold, so that nothing has to open every run.
SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE runs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    settled INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    document TEXT NOT NULL
);
CREATE INDEX unsettled_runs ON runs (number) WHERE NOT settled;
CREATE INDEX run_names ON runs (name);
CREATE TABLE charges (
    run TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    kind TEXT NOT NULL,
    usd_per_hour REAL NOT NULL,
    since REAL NOT NULL,
    until REAL NOT NULL,
    is_open INTEGER NOT NULL,
    PRIMARY KEY (run, attempt, kind)
);
CREATE TABLE shortfalls (job TEXT NOT NULL, at REAL NOT NULL, document TEXT NOT NULL);
CREATE TABLE measurements (at REAL NOT NULL, document TEXT NOT NULL);
CREATE TABLE costs (
    run TEXT PRIMARY KEY,
    since REAL NOT NULL,
    until REAL NOT NULL,
    awaits_bill INTEGER NOT NULL,
    document TEXT NOT NULL
);
CREATE TABLE alerts (key TEXT PRIMARY KEY, due REAL, document TEXT NOT NULL);
CREATE INDEX due_alerts ON alerts (due) WHERE due IS NOT NULL;
CREATE TABLE sweeps (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    is_open INTEGER NOT NULL,
    document TEXT NOT NULL
);
CREATE INDEX open_sweeps ON sweeps (number) WHERE is_open;
CREATE TABLE trials (key TEXT PRIMARY KEY, run TEXT NOT NULL);
CREATE TABLE pipelines (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    is_open INTEGER NOT NULL,
    document TEXT NOT NULL
);
CREATE INDEX open_pipelines ON pipelines (number) WHERE is_open;
CREATE TABLE schedules (name TEXT PRIMARY KEY, document TEXT NOT NULL);
CREATE TABLE nights (
    schedule TEXT NOT NULL,
    due REAL NOT NULL,
    is_open INTEGER NOT NULL,
    document TEXT NOT NULL,
    PRIMARY KEY (schedule, due)
);
CREATE INDEX open_nights ON nights (schedule, due) WHERE is_open;
PRAGMA user_version = {VERSION};
COMMIT;
"""
