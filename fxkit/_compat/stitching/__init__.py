"""The private parts of PyTorch that ``stitch`` needs. Each module here imports Dynamo."""
