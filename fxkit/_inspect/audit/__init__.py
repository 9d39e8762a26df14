"""Check every box of a model at every stage."""

from fxkit._inspect.audit.audit import audit
from fxkit._inspect.audit.report import AuditReport, AuditRow

__all__ = ["AuditReport", "AuditRow", "audit"]
