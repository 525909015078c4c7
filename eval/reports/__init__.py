"""Show results as terminal tables, and write them as report.json and report.html."""
