"""Whether a job may start: the policy, grace, holds, operators' actions and reports."""
