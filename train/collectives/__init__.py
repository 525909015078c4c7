"""All-reduce schedules, and the choice among them while a job runs."""
