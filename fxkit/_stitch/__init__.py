"""The whole graph of a model that Dynamo breaks into pieces."""
