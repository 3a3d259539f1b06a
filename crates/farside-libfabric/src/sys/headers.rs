//! Has a C compiler check every declared size, offset and constant against the real headers.

use std::io::Write;
use std::process::{Command, Stdio};

use super::{abi, constants, queues};

/// The compiler's complaints.
fn refute(claims: &[(String, i64)]) -> String {
    let headers = ["fi_atomic", "fi_cm", "fi_collective", "fi_tagged", "providers/fi_prov"];
    let mut source = headers.map(|name| format!("#include <rdma/{name}.h>\n")).concat();
    for (c, value) in claims {
        source += &format!("_Static_assert(({c}) == {value}, \"{c} is not {value}\");\n");
    }
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-w", "-xc", "-"]);
    let mut compiler = compiler.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    String::from_utf8_lossy(&compiler.wait_with_output().unwrap().stderr).into_owned()
}

#[test]
#[ignore = "needs libfabric's headers, as with CPATH=$(tools/mpi/fetch libfabric-headers)"]
fn every_size_offset_and_constant_is_libfabrics() {
    let formats =
        ["", "msg_", "data_", "tagged_"].into_iter().zip(constants::FI_CQ_FORMAT_CONTEXT..);
    let entries = formats.map(|(name, format)| {
        (format!("sizeof(struct fi_cq_{name}entry)"), queues::entry_size(format).unwrap() as i64)
    });
    let complaints =
        refute(&[abi::assumptions(), constants::assumptions(), entries.collect()].concat());
    assert!(complaints.is_empty(), "{complaints}");
    assert!(refute(&[("FI_EP_RDM".into(), 1)]).contains("FI_EP_RDM is not 1"));
}
