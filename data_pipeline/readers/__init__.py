"""Read corpus files as conversations. Start at `inputs.Input`.

A file is read in three steps:

1. `sources` finds the files in a folder or an archive, and opens their bytes.
2. A *container* (`containers/`) knows a file format, such as JSON Lines, CSV or xlsx. It cuts the file into *frames*:
   one raw record each, with its line number.
3. A *layout* (`layouts/`) knows what a record looks like, such as ShareGPT or KdConv. It parses a raw record into
   conversations. Cleaning runs this step in its worker processes.

`detection/` chooses the container and the layout from a file's first records, and returns them as a `CorpusFile`.
To add a layout, follow the steps in `layouts/registry.py`.

Files that are not corpora (knowledge, prompt sets, replies to score, word lists) are read with `entry_file.EntryFile`.
"""
