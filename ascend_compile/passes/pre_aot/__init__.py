"""Passes on Dynamo's graph, before AOTAutograd traces it to ATen."""
