"""Reading and writing volumes, DICOM series, labels and DICOM SEG."""
