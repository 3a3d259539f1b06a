//! Has a C compiler check every declared size, offset and constant against the real headers.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::*;
use crate::codes::*;

/// What the declaring macros cannot list: members of unions, and distances from a structure's end.
fn irregular() -> Vec<(String, i64)> {
    let target = offset_of!(ibv_send_wr, wr);
    let context = offset_of!(verbs_context, _context);
    let member =
        |path, offset| (format!("offsetof(struct ibv_send_wr, wr.{path})"), target + offset);
    let before_context = |name, offset| {
        let distance = format!(
            "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {name})"
        );
        (distance, context - offset)
    };
    let all = [
        member("rdma.remote_addr", offset_of!(RdmaTarget, remote_addr)),
        member("rdma.rkey", offset_of!(RdmaTarget, rkey)),
        member("atomic.remote_addr", offset_of!(AtomicTarget, remote_addr)),
        member("atomic.compare_add", offset_of!(AtomicTarget, compare_add)),
        member("atomic.swap", offset_of!(AtomicTarget, swap)),
        member("atomic.rkey", offset_of!(AtomicTarget, rkey)),
        before_context("query_port", offset_of!(verbs_context, _query_port)),
        before_context("sz", offset_of!(verbs_context, _sz)),
        ("_Alignof(union ibv_gid)".into(), align_of::<ibv_gid>()),
        // `active_speed_ex` follows the last member that Debian 12's header has.
        (
            "offsetof(struct ibv_port_attr, port_cap_flags2) + 4".into(),
            offset_of!(ibv_port_attr, active_speed_ex),
        ),
    ];
    all.map(|(c, value)| (c, value as i64)).into()
}

/// The compiler's complaints.
fn refute(claims: &[(String, i64)]) -> String {
    let mut source = String::from("#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n");
    for (c, value) in claims {
        source += &format!("_Static_assert(({c}) == {value}, \"{c} is not {value}\");\n");
    }
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-w", "-xc", "-"]);
    let compiler = compiler.stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut compiler = compiler.spawn().unwrap();
    let input = compiler.stdin.take();
    input.unwrap().write_all(source.as_bytes()).unwrap();
    String::from_utf8_lossy(&compiler.wait_with_output().unwrap().stderr).into_owned()
}

#[test]
#[ignore = "needs rdma-core's headers, as with CPATH=$(tools/rdma-headers)"]
fn every_size_offset_and_constant_is_the_headers() {
    let all = [
        cm::assumptions(),
        constants::assumptions(),
        verbs::assumptions(),
        irregular(),
        Atomicity::assumptions(),
        EventKind::assumptions(),
        GidType::assumptions(),
        LinkLayer::assumptions(),
        Mtu::assumptions(),
        NodeType::assumptions(),
        PortState::assumptions(),
        QueuePairState::assumptions(),
        Status::assumptions(),
        TransportType::assumptions(),
    ];
    let complaints = refute(&all.concat());
    assert!(complaints.is_empty(), "{complaints}");
    assert!(refute(&[("IBV_QPT_RC".into(), 3)]).contains("IBV_QPT_RC is not 3"));
}
