"""`data clean`: turn raw corpora into one clean corpus. Start reading at pipeline.py.

There are three kinds of rule. Each rule has a field in `rules.Rules`, which holds its settings.

    normalizers/  change a text, for example by removing links or masking phone numbers
    filters/      drop a turn or a dialogue; the filter's name is recorded as the drop reason
    dedup/        drops exact duplicates, near duplicates and training data that repeats the test set

A *record* is one dialogue or document of the input. A dialogue is split wherever a turn is dropped, so one record can
become several *pieces*. A *shard* is a run of consecutive records, and the unit of work for a worker process.

docs/cleaning.md describes every rule and shows how to add one.
"""
