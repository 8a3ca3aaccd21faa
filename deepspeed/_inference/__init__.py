"""`init_inference`: a model that does not train, cast, placed and split among ranks."""
