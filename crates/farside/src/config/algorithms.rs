//! The names of the collectives and of their algorithms, and the setting that forces one.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    ReduceScatter,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    Scan,
    ExclusiveScan,
}

impl Kind {
    pub(crate) const ALL: [Self; 11] = {
        use Kind::*;
        [
            Barrier,
            Broadcast,
            Reduce,
            Allreduce,
            ReduceScatter,
            Gather,
            Scatter,
            Allgather,
            Alltoall,
            Scan,
            ExclusiveScan,
        ]
    };

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::Allreduce => "allreduce",
            Self::ReduceScatter => "reduce_scatter",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Allgather => "allgather",
            Self::Alltoall => "alltoall",
            Self::Scan => "scan",
            Self::ExclusiveScan => "exclusive_scan",
        }
    }

    pub(crate) fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    pub(crate) fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    Tree,
    Doubling,
    Halving,
    Ring,
    Bruck,
    Direct,
    Pipeline,
}

impl Algorithm {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Tree => "tree",
            Self::Doubling => "doubling",
            Self::Halving => "halving",
            Self::Ring => "ring",
            Self::Bruck => "bruck",
            Self::Direct => "direct",
            Self::Pipeline => "pipeline",
        }
    }

    pub(crate) fn all_for(kind: Kind) -> &'static [Self] {
        use Algorithm::*;
        match kind {
            Kind::Barrier => &[Doubling, Tree],
            Kind::Allreduce => &[Doubling, Halving, Ring, Tree],
            Kind::Broadcast | Kind::Reduce => &[Tree, Ring, Pipeline],
            Kind::ReduceScatter => &[Doubling, Halving, Ring],
            Kind::Scan | Kind::ExclusiveScan => &[Doubling, Ring],
            Kind::Gather | Kind::Scatter => &[Tree, Direct],
            Kind::Allgather => &[Bruck, Ring],
            Kind::Alltoall => &[Bruck, Direct],
        }
    }
}

/// The algorithms that the user has chosen, as in `allreduce=ring,broadcast=tree`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Forced([Option<Algorithm>; Kind::ALL.len()]);

impl Forced {
    pub(crate) fn get(&self, kind: Kind) -> Option<Algorithm> {
        self.0[kind as usize]
    }
}

impl fmt::Display for Forced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let item = |kind: Kind| Some(format!("{}={}", kind.name(), self.get(kind)?.name()));
        let items: Vec<_> = Kind::ALL.into_iter().filter_map(item).collect();
        if items.is_empty() { f.write_str("auto") } else { f.write_str(&items.join(",")) }
    }
}

impl FromStr for Forced {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut forced = Self::default();
        let text = text.to_ascii_lowercase();
        for item in text.split(',').map(str::trim).filter(|item| !matches!(*item, "" | "auto")) {
            let (collective, name) = item.split_once('=').ok_or(())?;
            let kind =
                Kind::ALL.into_iter().find(|kind| kind.name() == collective.trim()).ok_or(())?;
            let algorithm =
                Algorithm::all_for(kind).iter().find(|algorithm| algorithm.name() == name.trim());
            forced.0[kind as usize] = Some(*algorithm.ok_or(())?);
        }
        Ok(forced)
    }
}
