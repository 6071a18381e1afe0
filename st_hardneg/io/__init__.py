"""Files: readers, writers and the review sheet."""
