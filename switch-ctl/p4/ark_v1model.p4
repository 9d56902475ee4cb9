// The pipeline for bmv2.

#include <core.p4>
#include <v1model.p4>

#include "headers.p4"

#define DIRECT_COUNTER(name) direct_counter(CounterType.packets_and_bytes) name

control FlowHash(in hashed_t fields, out bit<32> flow_hash) {
    apply {
        hash(flow_hash, HashAlgorithm.crc32, 32w0,
             {fields.tenant, fields.source, fields.destination, fields.source_port,
              fields.destination_port},
             33w0x100000000);
    }
}

#include "pipeline.p4"

struct nothing_t {}

parser Parse(packet_in packet, out headers_t hdr, inout nothing_t meta,
             inout standard_metadata_t standard) {
    Headers() headers;
    state start {
        headers.apply(packet, hdr);
        transition accept;
    }
}

control ArkIngress(inout headers_t hdr, inout nothing_t meta, inout standard_metadata_t standard) {
    Steer() steer;
    apply {
        bool send;
        steer.apply(hdr, standard.ingress_port, standard.egress_spec, send);
        if (!send || standard.parser_error != error.NoError) {
            mark_to_drop(standard);
        }
    }
}

control ArkEgress(inout headers_t hdr, inout nothing_t meta, inout standard_metadata_t standard) {
    apply {}
}

control NoChecksum(inout headers_t hdr, inout nothing_t meta) {
    apply {}
}

control Deparse(packet_out packet, in headers_t hdr) {
    apply {
        packet.emit(hdr);
    }
}

V1Switch(Parse(), NoChecksum(), ArkIngress(), ArkEgress(), NoChecksum(), Deparse()) main;
