import pytest

from preheat.text.formats import CALL_FORMATS
from preheat.text.template import ChatTemplate
from preheat.text.tool_format import PROBE, ToolFormat
from tests.support.tools import template


@pytest.mark.parametrize("format_name", CALL_FORMATS)
def test_each_format_in_the_table_is_detected_from_its_template(format_name):
    chat_template = ChatTemplate(template(format_name), {})
    probe = chat_template.render(chat_template.variables(PROBE))
    detected = ToolFormat.detect(chat_template.source, probe)
    assert detected.calls is CALL_FORMATS[format_name]
    assert detected.is_native
