"""ML-Agents' protobuf messages, built at run time: its own package does not import on Python 3.11.

A map is declared as what it is on the wire, a list of entries.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is `number name type`, and * marks a repeated one.
_MESSAGES = {
    "Meta": "1 api_version int32, 2 name string, 3 steps int32, 4 episodes int32, "
    "5 mean_reward float",
    "ActionSpec": "1 continuous int32, 2 branch_count int32, 3 branches int32*",
    "Brain": "3 old_sizes int32*, 6 old_is_continuous int32, 7 name string, 8 is_training bool, "
    "9 actions ActionSpec",
    "Floats": "1 data float*",
    "Observation": "1 shape int32*, 2 compression int32, 3 png bytes, 4 floats Floats, "
    "5 channel_mapping int32*, 6 dimension_properties int32*, 7 type int32",
    "AgentInfo": "7 reward float, 8 done bool, 9 interrupted bool, 10 id int32, "
    "11 forbidden bool*, 13 observations Observation*, 14 group int32, 15 group_reward float",
    "Action": "1 old_actions float*, 6 continuous float*, 7 discrete int32*",
    "Pair": "1 info AgentInfo, 2 action Action",
    "Infos": "1 items AgentInfo*",
    "InfosEntry": "1 key string, 2 value Infos",
    "Actions": "1 items Action*",
    "ActionsEntry": "1 key string, 2 value Actions",
    "Capabilities": "1 base bool, 2 stacked_pngs bool, 3 channel_mapping bool, 4 hybrid bool, "
    "5 analytics bool, 6 variable_length bool, 7 groups bool",
    "InitOutput": "2 communication_version string, 5 brains Brain*, 7 package_version string",
    "InitInput": "1 seed int32, 2 communication_version string, 3 package_version string, "
    "4 capabilities Capabilities, 5 num_areas int32",
    "StepOutput": "2 infos InfosEntry*, 3 side_channel bytes",
    "StepInput": "1 actions ActionsEntry*, 4 command int32, 5 side_channel bytes",
    "Output": "1 step StepOutput, 2 init InitOutput",
    "Input": "1 step StepInput, 2 init InitInput",
    "Header": "1 status int32",
    "Envelope": "1 header Header, 2 output Output, 3 input Input",
}


class Malformed(Exception):
    """A message, from a game or a file, that cannot be used. The text is a clause that says why."""


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="unity.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.removesuffix("*")) in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


Meta, Brain, Pair, Envelope, Capabilities = map(
    _classes().__getitem__, ("Meta", "Brain", "Pair", "Envelope", "Capabilities")
)
