"""The test switch's tables, which refuse whatever the specification lets a server refuse."""

from grpc import StatusCode

from fabric.messages import p4


class Refusal(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


def invalid(message):
    return Refusal(StatusCode.INVALID_ARGUMENT, message)


def number(value, bits):
    if not value or (value[0] == 0 and len(value) > 1):
        raise Refusal(StatusCode.OUT_OF_RANGE, f"{value!r} is not a shortest bytestring")
    result = int.from_bytes(value, "big")
    if result >> bits:
        raise Refusal(StatusCode.OUT_OF_RANGE, f"{result} is wider than {bits} bits")
    return result


class Entry:
    __slots__ = "params", "encoded", "packets", "bytes"

    def __init__(self):
        self.packets = self.bytes = 0


class Table:
    """A key has the fields in the P4Info's order. A prefix among them is (value, length)."""

    def __init__(self, table, actions):
        self.name = table.preamble.alias
        self.size = table.size
        self.counted = bool(table.direct_resource_ids)
        self.entries = {}
        self._fields = {field.id: (index, field.bitwidth, field.match_type == field.LPM)
                        for index, field in enumerate(table.match_fields)}
        self._omitted = [(0, 0) if prefix else None for _, _, prefix in self._fields.values()]
        self._actions = {ref.id: {param.id: param.bitwidth for param in actions[ref.id].params}
                         for ref in table.action_refs if ref.scope != ref.DEFAULT_ONLY}
        # Most entries share a few actions, and checking is what a write costs.
        self._checked_actions = {}

    def _key(self, entry):
        key = self._omitted.copy()
        for match in entry.match:
            try:
                index, bits, prefix = self._fields[match.field_id]
            except KeyError:
                raise invalid(f"{self.name} has no field {match.field_id}") from None
            if key[index] is not self._omitted[index]:
                raise invalid("a field is matched twice")
            if not match.HasField("lpm" if prefix else "exact"):
                raise invalid("a field is matched in the wrong way")
            if not prefix:
                key[index] = number(match.exact.value, bits)
                continue
            value, length = key[index] = number(match.lpm.value, bits), match.lpm.prefix_len
            if not 0 < length <= bits:
                raise invalid(f"a prefix of length {length}; one that matches all is left out")
            if value & ((1 << bits - length) - 1):
                raise invalid("a prefix has bits set past its length")
        if None in key:
            raise invalid("an exact field is missing")
        return tuple(key)

    def _params(self, wrapped):
        encoded = wrapped.SerializeToString()
        if encoded not in self._checked_actions:
            widths = self._actions.get(wrapped.action.action_id)
            if widths is None:
                raise invalid(f"{self.name} has no action {wrapped.action.action_id}")
            if sorted(param.param_id for param in wrapped.action.params) != sorted(widths):
                raise invalid("each parameter must be given once")
            given = {param.param_id: param.value for param in wrapped.action.params}
            self._checked_actions[encoded] = [number(given[id], widths[id]) for id in widths]
        return self._checked_actions[encoded]

    def write(self, kind, entry, touched):
        """`touched` has the keys of the batch so far."""
        if entry.is_default_action:
            raise Refusal(StatusCode.PERMISSION_DENIED, "the default action is constant")
        if entry.priority:
            raise invalid("a table without ternary fields takes no priority")
        key = self._key(entry)
        if (self, key) in touched:
            raise invalid("a batch has no order, so it must not touch an entry twice")
        touched.add((self, key))
        if kind == p4.Update.INSERT:
            if key in self.entries:
                raise Refusal(StatusCode.ALREADY_EXISTS, "the entry exists")
            if len(self.entries) >= self.size:
                raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"{self.name} is full")
            stored = Entry()
        elif kind not in (p4.Update.MODIFY, p4.Update.DELETE):
            raise invalid("the update has no type")
        elif (stored := self.entries.get(key)) is None:
            raise Refusal(StatusCode.NOT_FOUND, "there is no such entry")
        elif kind == p4.Update.DELETE:
            del self.entries[key]
            return
        stored.params = self._params(entry.action)
        stored.encoded = entry.SerializeToString()
        self.entries[key] = stored

    def read(self, wanted, response):
        if wanted.match or wanted.priority or wanted.HasField("action"):
            raise Refusal(StatusCode.UNIMPLEMENTED, "only whole tables can be read")
        counted = self.counted and wanted.HasField("counter_data")
        # In no order that a client could rely on.
        for stored in reversed(self.entries.values()):
            entry = response.entities.add().table_entry
            entry.MergeFromString(stored.encoded)
            if counted:
                entry.counter_data.packet_count = stored.packets
                entry.counter_data.byte_count = stored.bytes

    def exact(self, *key):
        return self.entries.get(key)

    def longest(self, *key):
        """The last field is a 32-bit address."""
        *others, address = key
        for length in range(32, -1, -1) if self.entries else ():
            prefix = address >> 32 - length << 32 - length
            if found := self.entries.get((*others, (prefix, length))):
                return found
        return None


def make_tables(p4info):
    """By their ids."""
    actions = {action.preamble.id: action for action in p4info.actions}
    return {table.preamble.id: Table(table, actions) for table in p4info.tables}
