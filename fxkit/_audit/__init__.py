"""Check every box of a model at every stage."""

from fxkit._audit.audit import audit
from fxkit._audit.report import AuditReport, AuditRow

__all__ = ["AuditReport", "AuditRow", "audit"]
