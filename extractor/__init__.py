"""The recipe of the brain extractor's weights. The package uses only the ONNX file that it writes."""
