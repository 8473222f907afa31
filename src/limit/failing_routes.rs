//! Detects a route that fails while its host's other routes work, which is not a sign of a limit.

use smol_str::SmolStr;

/// A route's failures are attributed to it alone once it has failed this many times in a row...
const RUN: u32 = 3;
/// ...while the other routes got at least this many responses...
const ANSWERS: u32 = 2;
/// ...and this many for each of their own failures.
const ANSWERS_PER_FAILURE: u32 = 3;
/// How many failing routes are tracked for one host.
const MAX_ROUTES: usize = 64;

/// The routes whose latest result was a failure.
#[derive(Debug, Default)]
pub(super) struct FailingRoutes(Vec<Run>);

#[derive(Debug, Default)]
struct Run {
    route: SmolStr,
    failures: u32,
    /// The results of the other routes since this run began.
    other_answers: u32,
    other_failures: u32,
}

impl FailingRoutes {
    /// Whether some routes are failing, and this is not one of them.
    pub(super) fn are_others(&self, route: &str) -> bool {
        !self.0.is_empty() && self.0.iter().all(|run| run.route != route)
    }

    pub(super) fn answer(&mut self, route: &str) {
        self.0.retain(|run| run.route != route);
        for run in &mut self.0 {
            run.other_answers = run.other_answers.saturating_add(1);
        }
    }

    /// Counts a failure. Returns whether it is specific to the route.
    pub(super) fn failure(&mut self, route: &str) -> bool {
        let known = self.0.iter().position(|run| run.route == route);
        let mut run = known.map_or_else(Run::default, |index| self.0.remove(index));
        run.route = route.into();
        run.failures = run.failures.saturating_add(1);
        // A second route that is down must not hide the first.
        if run.failures < RUN {
            for other in &mut self.0 {
                other.other_failures = other.other_failures.saturating_add(1);
            }
        }
        let needed = run.other_failures.saturating_mul(ANSWERS_PER_FAILURE);
        let is_own = run.failures >= RUN && run.other_answers >= needed.max(ANSWERS);
        if self.0.len() == MAX_ROUTES {
            self.0.remove(0);
        }
        self.0.push(run);
        is_own
    }
}

#[cfg(test)]
mod tests {
    use super::FailingRoutes;

    #[test]
    fn a_failure_is_the_routes_own_only_while_others_answer() {
        let mut routes = FailingRoutes::default();
        assert_eq!([(); 4].map(|()| routes.failure("de")), [false; 4]);
        routes.answer("us");
        routes.answer("us");
        assert!(routes.failure("de"));
        routes.failure("us");
        assert!(!routes.failure("de"));
    }
}
