"""Programs that use jaxlp. Run each from the source folder, as `python -m examples.NAME`."""
