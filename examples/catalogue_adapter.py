"""The function registry of spaCy and Thinc (`pip install catalogue`).

It has no public way to remove a name, so the rules that test removal are unsupported.
"""

from importlib.metadata import version

import catalogue

from opconform import DispatchDialect


class Catalogue:
    name = "catalogue"
    version = version("catalogue")
    dispatch_dialect = DispatchDialect(duplicate_names="replace")
    has_namespaces = True

    def register_function(self, name, function, namespace="default"):
        catalogue.create(namespace).register(name, func=function)

    override_function = register_function

    def has_function(self, name, namespace="default"):
        return name in catalogue.create(namespace)

    def list_functions(self, namespace="default"):
        return list(catalogue.create(namespace).get_all())

    def call_function(self, name, arguments, namespace="default"):
        return arguments.apply(lambda *values: catalogue.create(namespace).get(name)(*values))
