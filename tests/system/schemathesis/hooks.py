"""Keeps the waiting route in the run, without the wait."""

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.query, dict) and "until" in case.query:
        case.query["wait_seconds"] = 0
