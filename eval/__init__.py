"""Evaluation. Each subpackage imports only those below it.

tasks, rating   one module for each `eval` command; ratings by people and by a judge model
reports         terminal tables, report.json and report.html
metrics         from replies to scores with confidence intervals; a new metric goes in metrics/registry.py
backends        what is evaluated: a local model, an HTTP endpoint or a file of replies
data            test items, openers, files of replies and training data
"""
