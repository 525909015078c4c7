"""What an evaluation reads: test items, openers, files of replies, training data and earlier results."""
