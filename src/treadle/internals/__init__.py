"""Every private name of another library that treadle uses, in one module for each library.

A library may rename such a name in any release. tests/internals has a test for each, and checks that no other module
uses one. pyproject.toml bounds those that treadle requires at the last release on which these tests have passed.
"""
