"""What a cleaning run tells its user."""
