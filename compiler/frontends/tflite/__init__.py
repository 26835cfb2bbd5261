"""The TFLite frontend. Only `reading` needs the `tflite` package, and only when it reads."""
