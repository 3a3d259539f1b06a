//! Runs 8-byte collectives for `bench/instructions` to count. Two ranks are on this thread, and only
//! the function `counted` is measured.
//!
//! An operation is a collective's name, or that after `started_`, `planned_` or `early_`. The other
//! rank has started its call by then, so nothing waits. Only an `early_` call starts before the other
//! rank's, and so is queued until its wait.

use std::hint::black_box;

use farside::{Collective, Context, Op, Result, Team};

/// Enough for a team's lock to become this thread's own.
const WARM_UP: usize = 1000;

#[inline(never)]
fn counted(work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    black_box(work)()
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (operation, count) =
        (arguments.next(), arguments.next().and_then(|count| count.parse::<usize>().ok()));
    let (Some(operation), Some(count)) = (operation, count) else {
        eprintln!("run this through bench/instructions");
        return Ok(());
    };
    let forms = ["started_", "planned_", "early_"];
    let form = forms.into_iter().find(|form| operation.starts_with(form)).unwrap_or_default();
    let (teams, counts) = (two_ranks(&Context::new()?)?, black_box([1, 1]));
    let job = Job { teams, form, count };
    // The counted rank is the root.
    match &operation[form.len()..] {
        "barrier" => job.repeat(Collective::barrier, 0, 0),
        "allreduce" => job.repeat(|| Collective::<f64>::allreduce(Op::Sum), 1, 1),
        "reduce" => job.repeat(|| Collective::<f64>::reduce(Op::Sum, 0), 1, 1),
        "reduce_scatter" => job.repeat(|| Collective::<f64>::reduce_scatter(Op::Sum), 2, 1),
        "gather" => job.repeat(|| Collective::<f64>::gather(0), 1, 2),
        "scatter" => job.repeat(|| Collective::<f64>::scatter(0), 2, 1),
        "alltoall" => job.repeat(Collective::<f64>::alltoall, 2, 2),
        "allgatherv" => job.repeat(|| Collective::<f64>::allgatherv(&counts), 1, 2),
        "alltoallv" => job.repeat(|| Collective::<f64>::alltoallv(&counts, &counts), 2, 2),
        _ => panic!("{operation} is no operation"),
    }
}

fn two_ranks(context: &Context) -> Result<[Team; 2]> {
    let root = std::net::TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr());
    let root = &root.expect("loopback has a free port").to_string();
    let [team, other] = std::thread::scope(|scope| {
        let joining = [0, 1].map(|rank| scope.spawn(move || Team::join(context, rank, 2, root)));
        joining.map(|rank| rank.join().expect("joining does not panic"))
    });
    Ok([team?, other?])
}

struct Job<'a> {
    teams: [Team; 2],
    form: &'a str,
    count: usize,
}

impl Job<'_> {
    /// Describing the collective counts too, unless it is planned. `from` and `to` are the buffers' lengths.
    fn repeat<T: farside::Plain + Default + Unpin>(
        &self,
        describe: impl Fn() -> Collective<T>,
        from: usize,
        to: usize,
    ) -> Result<()> {
        let [team, other] = &self.teams;
        let make = || black_box((vec![T::default(); from], vec![T::default(); to]));
        let plan_on = |team: &Team| team.plan(&describe(), make().0, make().1);
        let (mut plan, mut others, mut buffers) = (plan_on(team)?, plan_on(other)?, make());
        for call in 0..WARM_UP + self.count {
            let run = |work: &mut dyn FnMut() -> Result<()>| {
                if call >= WARM_UP { counted(work) } else { work() }
            };
            if self.form != "early_" {
                others.start()?;
            }
            match self.form {
                "" => run(&mut || team.run(&describe(), &buffers.0, &mut buffers.1))?,
                "planned_" => run(&mut || plan.start().and_then(|()| plan.wait()))?,
                "started_" => run(&mut || {
                    let (input, output) = std::mem::take(&mut buffers);
                    let ended = team.start(&describe(), input, output).wait()?;
                    // What is in their place holds no memory.
                    std::mem::forget(std::mem::replace(&mut buffers, ended));
                    Ok(())
                })?,
                _ => {
                    run(&mut || plan.start())?;
                    others.start()?;
                    run(&mut || plan.wait())?;
                }
            }
            others.wait()?;
        }
        Ok(())
    }
}
