//! Runs every fuzz target on what the fuzzer once found, and on seeded noise.

use std::path::Path;

/// Each file in `fuzz/findings/TARGET` once broke that target.
fn replay(name: &str, target: fn(&[u8])) {
    let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/findings").join(name);
    for finding in std::fs::read_dir(findings).into_iter().flatten() {
        let path = finding.unwrap().path();
        println!("{}", path.display());
        target(&std::fs::read(path).unwrap());
    }
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut input = vec![0; random.usize(..200)];
        random.fill(&mut input);
        println!("seed {seed}");
        target(&input);
    }
}

macro_rules! targets {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            replay(stringify!($name), super::$name);
        }
    )*};
}
targets!(address, bootstrap, frames, handshake, key, notice, ring, route, settings);
