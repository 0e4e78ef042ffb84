"""The built-in methods. Each module registers its methods with `@bench.method`, as a plugin does."""
