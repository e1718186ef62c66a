"""Sessions as plain files, in the format of TARS: an index, and a file of messages for each."""
