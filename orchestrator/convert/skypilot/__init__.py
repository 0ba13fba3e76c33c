"""SkyPilot's task files, written from jobs and read into them. SkyPilot itself is not needed."""
