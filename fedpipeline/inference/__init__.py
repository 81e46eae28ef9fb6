"""From scan to mask and volumes on ONNX Runtime, without torch or MONAI."""
