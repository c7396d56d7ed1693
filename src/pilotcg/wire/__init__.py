"""All that crosses a process boundary: messages, reports, the status, the plan and the journal."""
