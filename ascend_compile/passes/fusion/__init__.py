"""The rules, one family in each module. Importing this package registers them all."""

from ascend_compile.registration import import_modules_of

import_modules_of(__name__)
