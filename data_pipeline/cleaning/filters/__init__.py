"""Filters drop a turn or a dialogue.

Those in record.py need only the record itself. Those in corpus.py need counts over the whole corpus.
"""
