"""The reports in a clean corpus: report.json, report.html, dropped.jsonl, cut.jsonl and the dataset card."""
