"""Text search. TF-IDF and BM25 both implement `Retriever`."""
