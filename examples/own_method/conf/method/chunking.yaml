_target_: chunking.Chunking
