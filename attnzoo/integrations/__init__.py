"""The only code that names other libraries' classes. Each module is imported once its library is in use."""
