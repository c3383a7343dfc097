import mcp_types
import mcp_types.version

from gateway.protocol import constants


def test_constants_are_the_official_sdks():
    ours = {name: value for name, value in vars(constants).items() if name.isupper()}
    assert ours == {name: getattr(mcp_types.version if name.startswith("LATEST") else mcp_types, name) for name in ours}
