"""A KV connector that only notes the calls around each layer's attention."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata
from vllm.model_executor.models.utils import extract_layer_index

CALLS = []


class RecordingConnector(KVConnectorBase_V1):
    def wait_for_layer_load(self, layer_name):
        CALLS.append(("load", extract_layer_index(layer_name)))

    def save_kv_layer(self, layer_name, *_, **__):
        CALLS.append(("save", extract_layer_index(layer_name)))

    def get_num_new_matched_tokens(self, *_):
        return 0, False

    def build_connector_meta(self, _):
        return KVConnectorMetadata()

    def _nothing(self, *_, **__):
        pass

    start_load_kv = wait_for_save = update_state_after_alloc = _nothing
