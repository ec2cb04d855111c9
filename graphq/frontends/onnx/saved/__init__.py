"""ONNX files and protos: reading them safely, and the one form that is traced."""
