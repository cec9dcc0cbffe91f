"""A callback for a LiteLLM proxy. It saves each call's standard payload, and its row of the spend log, in $LOG_FOLDER.

LiteLLM builds both. The proxy would send the first to a log sink, and store the second in its database.
"""

import json
import os
from pathlib import Path

from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy.spend_tracking.spend_tracking_utils import get_logging_payload


class Logger(CustomLogger):
    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        rows = {
            "litellm-payloads.jsonl": kwargs["standard_logging_object"],
            "litellm-spend-logs.jsonl": get_logging_payload(kwargs, response_obj, start_time, end_time),
        }
        for name, row in rows.items():
            with Path(os.environ["LOG_FOLDER"], name).open("a") as file:
                print(json.dumps(row, default=str), file=file)

    async_log_failure_event = async_log_success_event


logger = Logger()
