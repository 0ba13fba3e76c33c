"""The dashboard's server and routes."""
