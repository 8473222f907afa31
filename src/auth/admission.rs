//! One request's wait for a permit to use the gateway.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::Request;

use crate::{
    Attempt, Error,
    gateway::{
        account::{Account, Permit},
        meter::Meter,
        pass::Pass,
        targets::{Needs, Target},
        wait::PermitWait,
    },
};

pub(super) struct Admission {
    account: Arc<Account>,
    target: Target,
    needs: Needs,
    state: State,
}

enum State {
    Outside(PermitWait),
    Admitted(Permit),
}

impl Admission {
    pub(super) fn new(account: Arc<Account>, target: Target, needs: Needs) -> Self {
        Self {
            account,
            target,
            needs,
            state: State::Outside(PermitWait::default()),
        }
    }

    /// Takes a permit, if one is available now. Returns whether it has one.
    pub(super) fn try_enter(&mut self) -> Result<bool, Error> {
        if let Some(permit) = self.account.try_admit(&self.target, self.needs)? {
            self.state = State::Admitted(permit);
        }
        Ok(matches!(self.state, State::Admitted(_)))
    }

    pub(super) fn poll_enter(
        &mut self,
        attempt: &Attempt,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        if let State::Outside(wait) = &mut self.state {
            let polled = wait.poll(&self.account, &self.target, self.needs, Some(attempt), cx);
            self.state = State::Admitted(ready!(polled)?);
        }
        Poll::Ready(self.account.spend.check())
    }

    /// Releases the permit, for a request that cannot use it soon.
    pub(super) fn leave(&mut self) {
        self.state = State::Outside(PermitWait::default());
    }

    /// Transfers the permit to the transport, as the request is sent.
    pub(super) fn into_pass<B>(self, request: &Request<B>, attempt: &Attempt) -> Pass {
        let permit = match self.state {
            State::Admitted(permit) => permit,
            State::Outside(_) => Permit::default(),
        };
        let meter = Meter {
            account: self.account,
            bill: Attempt::bill_of(request),
            observers: attempt.listeners().unwrap_or_default(),
        };
        Pass::new(meter, self.target, permit)
    }
}
