class Error(RuntimeError):
    """A failure that spillway reports. The message names the cause and the likely cure."""


class OverBudget(Error):
    """What one op needs at once does not fit. The message names the budget that would do."""


class Unsupported(Error):
    """Something that cannot give the right result on a stored tensor."""
