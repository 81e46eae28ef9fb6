"""Bringing a scan to the form that a network sees, and a prediction back to the scan's grid."""
