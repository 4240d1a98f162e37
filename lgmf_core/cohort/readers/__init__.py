"""Pipeline-specific file conventions, one module per pipeline.

To support an fMRI pipeline, subclass `ScanFile` and add the class to `discovery.SCAN_READERS`. To
support an anatomy tool, write a module with an `is_volumetry_measure` predicate and add that to
`anatomy.TOOLS`.
"""
